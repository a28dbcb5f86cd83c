<annotation>
<filename>wrong.jpg</filename><object>
<name>ship</name><bndbox><xmin>8</xmin><ymin>8</ymin><xmax>24</xmax><ymax>16</ymax></bndbox></object><object>
<name>harbor</name><bndbox><xmin>32</xmin><ymin>24</ymin><xmax>48</xmax><ymax>32</ymax></bndbox></object></annotation>