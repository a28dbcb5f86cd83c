// A canvas map. World coordinates are Mercator degrees with y pointing south, or the pixels of one image.

const METRES_PER_DEGREE = 111319.5;
const GRATICULE_STEPS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60];
const MIN_GRATICULE_SPACING_PX = 110;
const MAX_SCALE_BAR_PX = 140;
const MAX_OUTLINED_SYMBOLS = 1000; // above this, symbols are drawn as dots
const COASTLINE_COLOR = "#b9c99f";
const FOOTPRINT_COLOR = "#4f9cf0";
const HIT_RADIUS_PX = 10;
const RADIANS = Math.PI / 180;

const projectLatitude = (latitude) => -Math.asinh(Math.tan(latitude * RADIANS)) / RADIANS;
const unprojectLatitude = (y) => Math.atan(Math.sinh(-y * RADIANS)) / RADIANS;

function formatDegrees(value, [positive, negative], digits) {
  const wrapped = value - 360 * Math.round(value / 360);
  return `${Math.abs(wrapped).toFixed(digits)}° ${wrapped < 0 ? negative : positive}`;
}

function computeBounds(points) {
  const bounds = [Infinity, Infinity, -Infinity, -Infinity];
  for (const [x, y] of points) {
    bounds[0] = Math.min(bounds[0], x);
    bounds[1] = Math.min(bounds[1], y);
    bounds[2] = Math.max(bounds[2], x);
    bounds[3] = Math.max(bounds[3], y);
  }
  return bounds;
}

class MapView {
  // `content` has the keys isGeographic, bounds, land, footprints, overview, markers, crosses and selected.
  content = null;
  #centre = [0, 0];
  #pixelsPerUnit = 1;
  #isDrawScheduled = false;
  #image = new Image();
  #baseState = [];

  constructor(baseCanvas, canvas, scaleBar, onSelect) {
    Object.assign(this, { baseCanvas, canvas, scaleBar });
    let dragDistance = 0;
    canvas.onpointerdown = (event) => {
      dragDistance = 0;
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      canvas.title = this.#findNearest(this.content.crosses, event)?.label ?? "";
      if (!event.buttons) return;
      dragDistance += Math.hypot(event.movementX, event.movementY);
      this.#centre[0] -= event.movementX / this.#pixelsPerUnit;
      this.#centre[1] -= event.movementY / this.#pixelsPerUnit;
      this.scheduleDraw();
    };
    canvas.onclick = (event) => {
      const marker = dragDistance < 4 && this.#findNearest(this.content.markers, event);
      if (marker) onSelect(marker);
    };
    canvas.onwheel = (event) => {
      event.preventDefault();
      this.zoomBy(event.deltaY < 0 ? 1.3 : 1 / 1.3, [event.offsetX, event.offsetY]);
    };
    this.#image.onload = () => this.scheduleDraw();
    new ResizeObserver(() => this.scheduleDraw()).observe(canvas);
  }

  get size() {
    return [this.canvas.clientWidth, this.canvas.clientHeight];
  }

  setContent(content) {
    const previous = this.content;
    this.content = content;
    if (content.overview && content.overview !== previous?.overview) this.#image.src = content.overview.url;
    if (content.bounds !== previous?.bounds) this.fitBounds();
    this.scheduleDraw();
  }

  fitBounds() {
    const [left, top, right, bottom] = this.content.bounds;
    const [width, height] = this.size;
    this.#centre = [(left + right) / 2, (top + bottom) / 2];
    this.#pixelsPerUnit = 0.9 * Math.min(width / (right - left || 0.01), height / (bottom - top || 0.01));
    this.scheduleDraw();
  }

  zoomBy(factor, anchor = this.size.map((side) => side / 2)) {
    const [minimum, maximum] = this.content.isGeographic ? [1, 2e5] : [0.005, 40];
    const before = this.#toWorld(anchor);
    this.#pixelsPerUnit = Math.min(Math.max(this.#pixelsPerUnit * factor, minimum), maximum);
    const after = this.#toWorld(anchor);
    this.#centre = this.#centre.map((value, axis) => value + before[axis] - after[axis]);
    this.scheduleDraw();
  }

  panIntoView(point) {
    const size = this.size;
    if (this.#createTransform()(point).some((value, axis) => value < 0 || value > size[axis])) this.#centre = [...point];
    this.scheduleDraw();
  }

  scheduleDraw() {
    if (this.#isDrawScheduled || !this.#image.complete) return; // the image's load event schedules the draw
    this.#isDrawScheduled = true;
    requestAnimationFrame(() => {
      this.#isDrawScheduled = false;
      this.#drawLayers();
    });
  }

  // Return a function from world to screen coordinates.
  #createTransform() {
    const [left, top] = this.#toWorld([0, 0]);
    const scale = this.#pixelsPerUnit;
    return ([x, y]) => [(x - left) * scale, (y - top) * scale];
  }

  #toWorld(screenPoint) {
    return this.size.map((side, axis) => this.#centre[axis] + (screenPoint[axis] - side / 2) / this.#pixelsPerUnit);
  }

  #findNearest(items, event) {
    const [x, y] = this.#toWorld([event.offsetX, event.offsetY]);
    let [nearest, minDistance] = [null, HIT_RADIUS_PX / this.#pixelsPerUnit];
    for (const item of items) {
      const distance = Math.hypot(item.point[0] - x, item.point[1] - y);
      if (distance < minDistance) [nearest, minDistance] = [item, distance];
    }
    return nearest;
  }

  // The base map is redrawn only if it has changed, so that a verdict redraws only the symbols.
  #drawLayers() {
    const { isGeographic, footprints, overview } = this.content;
    const toScreen = this.#createTransform();
    const baseState = [...this.#centre, this.#pixelsPerUnit, ...this.size, isGeographic, overview, this.#image.complete, ...footprints];
    if (baseState.length !== this.#baseState.length || baseState.some((value, index) => value !== this.#baseState[index])) {
      this.#baseState = baseState;
      const context = this.#clearCanvas(this.baseCanvas);
      this.#drawBaseMap(context, toScreen);
      if (isGeographic) this.#drawGraticule(context, toScreen);
      this.#updateScaleBar();
    }
    this.#drawSymbols(this.#clearCanvas(this.canvas), toScreen);
  }

  #clearCanvas(canvas) {
    const [width, height] = this.size.map((side) => Math.round(side * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    const context = canvas.getContext("2d");
    context.reset();
    context.scale(devicePixelRatio, devicePixelRatio);
    return context;
  }

  #drawBaseMap(context, toScreen) {
    const { land, footprints, overview } = this.content;
    const createPath = (rings) => {
      const path = new Path2D();
      for (const ring of rings) ring.forEach((point, index) => path[index ? "lineTo" : "moveTo"](...toScreen(point)));
      return path;
    };
    const landPath = createPath(land);
    context.fillStyle = "#0b1622";
    context.fillRect(0, 0, ...this.size);
    context.fillStyle = "#2e3630";
    context.fill(landPath, "evenodd");
    if (overview && this.#image.complete) {
      const [[left, top], [right, bottom]] = overview.corners.map(toScreen);
      context.globalCompositeOperation = "lighten"; // no-data is black
      context.drawImage(this.#image, left, top, right - left, bottom - top);
      context.globalCompositeOperation = "source-over";
    }
    context.strokeStyle = COASTLINE_COLOR;
    context.stroke(landPath);
    context.strokeStyle = context.fillStyle = FOOTPRINT_COLOR;
    for (const path of footprints.map(createPath)) {
      context.globalAlpha = 0.14 / Math.sqrt(footprints.length);
      if (!overview) context.fill(path, "evenodd");
      context.globalAlpha = 1;
      context.stroke(path);
    }
  }

  #drawSymbols(context, toScreen) {
    const { markers, crosses, selected } = this.content;
    const [width, height] = this.size;
    const drawVisibleItems = (items, drawSymbol) => {
      const isVisible = ([x, y]) => x >= 0 && y >= 0 && x <= width && y <= height;
      const visibleItems = items.filter((item) => isVisible(toScreen(item.point)));
      for (const [color, group] of Map.groupBy(visibleItems, (item) => item.color)) {
        context.strokeStyle = context.fillStyle = color;
        for (const item of group) {
          const [x, y] = toScreen(item.point).map(Math.round);
          if (visibleItems.length > MAX_OUTLINED_SYMBOLS) context.fillRect(x - 1, y - 1, 3, 3);
          else {
            context.beginPath();
            drawSymbol(x, y);
            context.stroke();
          }
        }
      }
    };
    drawVisibleItems(markers, (x, y) => context.arc(x, y, 5, 0, 2 * Math.PI));
    drawVisibleItems(crosses, (x, y) => {
      for (const offset of [-4, 4]) {
        context.moveTo(x - 4, y - offset);
        context.lineTo(x + 4, y + offset);
      }
    });
    context.lineWidth = 2;
    if (selected) drawVisibleItems([{ ...selected, color: "#fff" }], (x, y) => context.rect(x - 10, y - 10, 20, 20));
  }

  #drawGraticule(context, toScreen) {
    const [width, height] = this.size;
    const [[west, top], [east, bottom]] = [this.#toWorld([0, 0]), this.#toWorld([width, height])];
    const [south, north] = [bottom, top].map(unprojectLatitude);
    const drawLines = (start, end, lengthPx, hemispheres, drawLine) => {
      const minStep = ((end - start) * MIN_GRATICULE_SPACING_PX) / lengthPx;
      const step = GRATICULE_STEPS.find((candidate) => candidate >= minStep) ?? 90;
      const digits = Math.max(0, Math.ceil(-Math.log10(step)));
      for (let index = Math.ceil(start / step); index * step < end; index++) {
        drawLine(index * step, formatDegrees(index * step, hemispheres, digits));
      }
    };
    const drawLabelledLine = (rectangle, label, x, y) => {
      context.fillStyle = "#ffffff30";
      context.fillRect(...rectangle);
      context.fillStyle = "#e6ecf3";
      context.fillText(label, x, y);
    };
    context.font = "11px system-ui, sans-serif";
    drawLines(west, east, width, "EW", (longitude, label) => {
      const [x] = toScreen([longitude, 0]);
      drawLabelledLine([x, 0, 1, height], label, x + 4, 13);
    });
    drawLines(south, north, height, "NS", (latitude, label) => {
      const [, y] = toScreen([0, projectLatitude(latitude)]);
      drawLabelledLine([0, y, width, 1], label, 4, y - 4);
    });
  }

  // The scale is that of the map's central latitude.
  #updateScaleBar() {
    const { isGeographic } = this.content;
    const unitLength = isGeographic ? METRES_PER_DEGREE * Math.cos(unprojectLatitude(this.#centre[1]) * RADIANS) : 1;
    const maxLength = (MAX_SCALE_BAR_PX * unitLength) / this.#pixelsPerUnit;
    const magnitude = 10 ** Math.floor(Math.log10(maxLength));
    const length = magnitude * ([5, 2].find((factor) => factor * magnitude <= maxLength) ?? 1);
    const distance = length >= 1000 ? `${length / 1000} km` : `${length} m`;
    this.scaleBar.style.width = `${(MAX_SCALE_BAR_PX * length) / maxLength}px`;
    this.scaleBar.textContent = isGeographic ? distance : `${length} px`;
  }
}
