<annotation>
<filename>wrong.jpg</filename><object>
<name>harbor</name><bndbox><xmin>8</xmin><ymin>24</ymin><xmax>24</xmax><ymax>32</ymax></bndbox></object></annotation>