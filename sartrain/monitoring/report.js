// The review page: filters, counts, the table and verdicts. Data enters the DOM only as text nodes and attributes.

const ROW_HEIGHT_PX = 72;
const STORAGE_PREFIX = "sartrain-verdict:";
const VERDICT_KEYS = { a: "ship", r: "false", u: "" };
const SELECTION_KEYS = { arrowdown: 1, j: 1, arrowup: -1, k: -1 };
const COLORS = {
  detection: "#ffb000",
  "AIS matched": "#35d6a0",
  "AIS uncertain": "#f4f1a0",
  dark: "#ff5470",
  fixed: "#c58bff",
  rejected: "#7d8794",
};
const AIS_CATEGORIES = { matched: "AIS matched", uncertain: "AIS uncertain", dark: "dark" };
const UNMATCHED_COLOR = "#6fd3ff";

const getElement = (selector) => document.querySelector(selector);
const formatCount = (value) => value.toLocaleString("en-US");
const formatTime = (time) => time?.slice(0, 19).replace("T", " ") ?? "";
const formatStatus = (status) => status?.replaceAll("_", " ");

function createElement(tag, attributes, ...children) {
  const isSvg = ["svg", "image", "polygon"].includes(tag);
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.map((child) => child ?? ""));
  return element;
}

const createRow = (attributes, cells) => createElement("tr", attributes, ...cells.map((cell) => createElement("td", {}, cell)));

// Data

const data = JSON.parse(getElement("#data").textContent);
const projectPoint = ([longitude, latitude]) => [
  longitude - 360 * Math.round((longitude - data.central_longitude) / 360),
  projectLatitude(latitude),
];
// A ring is shifted as a whole, so that it is not split at the map's antimeridian.
function projectRing(ring) {
  const shift = projectPoint(ring[0])[0] - ring[0][0];
  return ring.map(([longitude, latitude]) => [longitude + shift, projectLatitude(latitude)]);
}

function convertToRows(columns) {
  const rows = [];
  for (const [name, values] of Object.entries(columns)) values.forEach((value, index) => ((rows[index] ??= {})[name] = value));
  return rows;
}

const { scenes } = data;
for (const scene of scenes) {
  scene.name = scene.file.split(/[\\/]/).at(-1);
  scene.date = scene.time?.slice(0, 10) ?? null;
  scene.footprint = scene.footprint.map(projectRing);
  if (!scene.overview) continue;
  const { corners } = scene.overview;
  if (scene.is_georeferenced) scene.overview.corners = projectRing(corners);
  else scene.pixelBounds = corners.flat();
}
const detections = convertToRows(data.detections);
for (const row of detections) {
  row.scene = scenes[row.scene];
  row.time ??= row.scene.time;
  row.date = row.scene.date;
  row.point = row.scene.is_georeferenced ? projectPoint([row.longitude, row.latitude]) : [row.x, row.y];
  row.fileVerdict = row.verdict;
}
const unmatchedShips = convertToRows(data.ais_unmatched).map((row) => ({
  scene: scenes[row.scene],
  point: projectPoint([row.longitude, row.latitude]),
  label: `AIS, not detected: ${row.mmsi} ${row.name ?? ""}`,
  color: UNMATCHED_COLOR,
}));
const land = data.land.map((ring) => ring.map(([longitude, latitude]) => [longitude, projectLatitude(latitude)]));
const dates = [...new Set(scenes.map((scene) => scene.date).filter(Boolean))].sort();
const geographicBounds = computeBounds([
  ...scenes.flatMap((scene) => (scene.is_georeferenced ? [...scene.footprint.flat(), ...(scene.overview?.corners ?? [])] : [])),
  ...detections.filter((row) => row.scene.is_georeferenced).map((row) => row.point),
]);
const hasColumn = (name) => (name === "date" ? dates.length > 0 : detections.some((row) => row[name] != null));

const state = { rows: [], selected: null, sortColumn: "score", sortSign: -1, hasStorage: true };

// Verdicts

// A stored verdict is dropped once the GeoPackage's own verdict has changed, since that edit is the newer one.
function loadVerdicts() {
  try {
    const stored = { ...localStorage };
    for (const row of detections) {
      const entry = JSON.parse(stored[STORAGE_PREFIX + row.id] ?? "null");
      row.verdict = entry?.fileVerdict === row.fileVerdict ? entry.verdict : row.fileVerdict;
    }
  } catch {
    state.hasStorage = false;
  }
}

function setVerdict(row, verdict) {
  row.verdict = verdict;
  try {
    localStorage.setItem(STORAGE_PREFIX + row.id, JSON.stringify({ verdict, fileVerdict: row.fileVerdict }));
  } catch {
    state.hasStorage = false;
  }
}

function formatCsvCell(value) {
  if (typeof value !== "string") return value ?? "";
  const text = /^[=+\-@\t\r]/.test(value) ? `'${value}` : value; // a spreadsheet would evaluate it
  return /[",;\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function saveVerdicts() {
  const reviewed = detections.filter((row) => row.id && (row.verdict || row.fileVerdict));
  const lines = [
    ["id", "verdict", "file", "score", "longitude", "latitude"],
    ...reviewed.map((row) => [row.id, row.verdict, row.scene.file, row.score, row.longitude, row.latitude]),
  ].map((cells) => `${cells.map(formatCsvCell).join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "text/csv" }));
  createElement("a", { href, download: "verdicts.csv" }).click();
}

// Filters and counts

const form = getElement("#filters");
const readFilters = () => Object.fromEntries(new FormData(form));

function createScenePredicate({ firstDate, lastDate, scene: sceneIndex }) {
  return (scene) =>
    (!sceneIndex || scene === scenes[sceneIndex]) &&
    (!firstDate || scene.date >= firstDate) &&
    (!lastDate || (scene.date !== null && scene.date <= lastDate));
}

function createRowPredicate({ minScore, minLength, maxLength, aisStatus, isFixed, verdict }) {
  return (row) =>
    (!minScore || row.score >= +minScore) &&
    (!minLength || row.length_m >= +minLength) &&
    (!maxLength || (row.length_m != null && row.length_m <= +maxLength)) &&
    (!aisStatus || row.ais_status === aisStatus) &&
    (!isFixed || String(Boolean(row.is_fixed)) === isFixed) &&
    (!verdict || (row.verdict || "none") === verdict);
}

// Rows without a value come last in both directions.
function compareRows(first, second) {
  const [a, b] = [first[state.sortColumn], second[state.sortColumn]];
  return (a == null) - (b == null) || state.sortSign * ((a > b) - (a < b));
}

function applyFilters() {
  const filters = readFilters();
  const [includesScene, includesRow] = [createScenePredicate(filters), createRowPredicate(filters)];
  state.rows = detections.filter((row) => includesScene(row.scene) && includesRow(row)).sort(compareRows);
  state.selected = state.rows[0] ?? null;
  scroller.scrollTop = 0;
  renderPage();
}

function renderCounts() {
  const filters = readFilters();
  const [includesScene, includesRow] = [createScenePredicate(filters), createRowPredicate(filters)];
  const scenesByDate = Map.groupBy(scenes.filter(includesScene), (scene) => scene.date);
  const rowsByDate = Map.groupBy(state.rows.filter(includesRow), (row) => row.date);
  const totals = [...dates, null].filter((date) => scenesByDate.has(date)).map((date) => {
    const group = scenesByDate.get(date);
    const area = group.reduce((sum, scene) => sum + (scene.searched_km2 ?? 0), 0);
    const count = rowsByDate.get(date)?.length ?? 0;
    const failedCount = group.filter((scene) => scene.status === "failed").length;
    const sceneCount = failedCount ? `${group.length} (${failedCount} failed)` : group.length;
    return { date, sceneCount, area, count, density: area ? count / area : null };
  });
  const maxDensity = Math.max(...totals.map((total) => total.density));
  const rows = totals.map(({ date, sceneCount, area, count, density }) => {
    const bar = createElement("div", { class: "bar", style: `width: ${(100 * density) / maxDensity || 0}%` });
    const areaText = formatCount(+area.toFixed(area < 100 ? 1 : 0));
    return createRow({}, [date ?? "unknown", sceneCount, areaText, formatCount(count), density?.toPrecision(3), bar]);
  });
  getElement("#counts tbody").replaceChildren(...rows);
}

function renderScenes() {
  const body = getElement("#scenes tbody");
  for (const scene of scenes) {
    const cells = [createElement("span", { title: scene.file }, scene.name), formatTime(scene.time), scene.detection_count, scene.description];
    body.append(createRow(scene.status === "failed" ? { class: "failed" } : {}, cells));
  }
}

// Table

function createChip({ chip, outline }) {
  const svg = createElement("svg", { class: "chip", viewBox: "0 0 100 100" });
  if (!chip) return svg;
  svg.append(createElement("image", { href: chip, width: 100, height: 100 }), createElement("polygon", { points: outline }));
  return svg;
}

function createVerdictButtons() {
  const accept = createElement("button", { type: "button", value: "ship", title: "Accept (A)" }, "✓");
  const reject = createElement("button", { type: "button", value: "false", title: "Reject (R)" }, "✗");
  return createElement("span", {}, accept, reject);
}

const tableColumns = [
  { name: "id", title: "Chip", format: createChip },
  { name: "class", title: "Class", format: (row) => row.class },
  { name: "score", title: "Score", format: (row) => row.score?.toFixed(2) },
  { name: "length_m", title: "Length", format: (row) => row.length_m && `${row.length_m.toFixed(0)} m` },
  { name: "time", title: "Date", format: (row) => formatTime(row.time).replace(" ", "\n") },
  { name: "ais_status", title: "AIS", format: (row) => [formatStatus(row.ais_status), row.mmsi].filter(Boolean).join("\n") },
  { name: "is_fixed", title: "Fixed", format: (row) => (row.is_fixed ? "yes" : "no") },
  { name: "verdict", title: "Verdict", format: createVerdictButtons },
].filter(({ name }) => (name === "class" ? new Set(data.detections.class).size > 1 : hasColumn(name)));
const scroller = getElement("#scroller");

function renderHeader() {
  const cells = tableColumns.map(({ name, title }) => {
    const cell = createElement("th", {}, title);
    if (name === state.sortColumn) cell.ariaSort = state.sortSign > 0 ? "ascending" : "descending";
    cell.onclick = () => {
      Object.assign(state, { sortColumn: name, sortSign: name === state.sortColumn ? -state.sortSign : -1 });
      renderHeader();
      applyFilters();
    };
    return cell;
  });
  getElement("#detections thead tr").replaceChildren(...cells);
}

// Only the rows in the viewport are in the DOM. Two spacer rows have the height of the others.
function renderTable() {
  const start = Math.max(Math.floor(scroller.scrollTop / ROW_HEIGHT_PX) - 2, 0);
  const rows = state.rows.slice(start, start + Math.ceil(scroller.clientHeight / ROW_HEIGHT_PX) + 4);
  const createSpacer = (rowCount) => createElement("tr", { style: `height: ${rowCount * ROW_HEIGHT_PX}px` });
  const elements = rows.map((row) => {
    const attributes = { "data-id": row.id, "data-verdict": row.verdict, "aria-selected": row === state.selected };
    const element = createRow(attributes, tableColumns.map(({ format }) => format(row)));
    element.style.height = `${ROW_HEIGHT_PX}px`;
    element.onclick = ({ target }) => {
      if (target.value) setVerdict(row, target.value === row.verdict ? "" : target.value);
      selectRow(row);
    };
    return element;
  });
  const remainingCount = state.rows.length - start - rows.length;
  getElement("#detections tbody").replaceChildren(createSpacer(start), ...elements, createSpacer(remainingCount));
}

function describeRow(row) {
  const joinParts = (...parts) => parts.filter(Boolean).join(", ");
  const formatValue = (name, prefix, suffix = "") => row[name] != null && `${prefix}${row[name].toFixed(0)}${suffix}`;
  const interval = row.length_low_m == null ? "" : ` (${row.length_low_m.toFixed(0)} to ${row.length_high_m.toFixed(0)})`;
  return {
    Detection: joinParts(row.class, row.score != null && `score ${row.score.toFixed(2)}`, formatValue("sigma0_db", "σ⁰ ", " dB"), row.id),
    Size: joinParts(formatValue("length_m", "length ", ` m${interval}`), formatValue("beam_m", "beam ", " m"), formatValue("axis_deg", "axis ", "°")),
    Position: row.scene.is_georeferenced
      ? joinParts(formatDegrees(row.latitude, "NS", 4), formatDegrees(row.longitude, "EW", 4))
      : joinParts(formatValue("x", "x "), formatValue("y", "y ")),
    Shore: row.shore_distance_m != null && `${(row.shore_distance_m / 1000).toFixed(1)} km`,
    Time: row.time && `${formatTime(row.time)} UTC`,
    AIS: joinParts(formatStatus(row.ais_status), row.mmsi && `MMSI ${row.mmsi}`, row.ais_name, formatValue("ais_distance_m", "", " m away")),
    Passes: row.passes_covered != null && `detected on ${row.passes_detected} of ${row.passes_covered}${row.is_fixed ? ", fixed" : ""}`,
    Note: row.likely_ambiguity && "likely azimuth ambiguity",
    Verdict: row.verdict || "unreviewed",
    File: row.scene.file,
  };
}

function renderDetail() {
  const row = state.selected;
  if (!row) return getElement("#detail").replaceChildren(detections.length ? "No detection passes the filters." : "No detections.");
  const items = Object.entries(describeRow(row))
    .filter(([, text]) => text)
    .flatMap(([name, text]) => [createElement("dt", {}, name), createElement("dd", {}, text)]);
  getElement("#detail").replaceChildren(createChip(row), createElement("dl", {}, ...items));
}

// Map

const map = new MapView(getElement("#base-map"), getElement("#symbols"), getElement("#scale"), selectRow);
const DEFAULT_BOUNDS = [-180, -90, 180, 90];

function getCategory(row) {
  if (row.verdict === "false") return "rejected";
  return row.is_fixed ? "fixed" : (AIS_CATEGORIES[row.ais_status] ?? "detection");
}

// Georeferenced scenes share one map. An image without a georeference is shown alone, in its pixels.
function renderMap() {
  const includedScenes = scenes.filter(createScenePredicate(readFilters()));
  const activeScene = state.selected?.scene ?? includedScenes.find((scene) => scene.overview);
  const isGeographic = activeScene?.is_georeferenced ?? true;
  const shownScenes = new Set(isGeographic ? includedScenes.filter((scene) => scene.is_georeferenced) : [activeScene]);
  const markers = state.rows.filter((row) => shownScenes.has(row.scene));
  const crosses = unmatchedShips.filter((ship) => shownScenes.has(ship.scene));
  const categories = new Set();
  for (const row of markers) {
    const category = getCategory(row);
    categories.add(category);
    row.color = COLORS[category];
  }
  const bounds = isGeographic ? geographicBounds : activeScene.pixelBounds;
  map.setContent({
    isGeographic,
    bounds: Number.isFinite(bounds?.[0]) ? bounds : DEFAULT_BOUNDS,
    land: isGeographic ? land : [],
    footprints: [...shownScenes].map((scene) => scene.footprint),
    overview: getElement("#show-image").checked ? activeScene?.overview : null,
    markers,
    crosses,
    selected: state.selected,
  });
  const entries = Object.entries(COLORS).flatMap(([name, color]) => (categories.has(name) ? [[`○ ${name}`, color]] : []));
  if (crosses.length) entries.push(["× AIS, not detected", UNMATCHED_COLOR]);
  if (isGeographic) entries.push(["— searched footprint", FOOTPRINT_COLOR], ["— coastline", COASTLINE_COLOR]);
  getElement("#legend").replaceChildren(...entries.map(([text, color]) => createElement("span", { style: `color: ${color}` }, text)));
}

// Page

function renderPage() {
  const countVerdicts = (verdict) => formatCount(detections.filter((row) => row.verdict === verdict).length);
  const warning = state.hasStorage ? "" : ". Browser storage is unavailable: save the verdicts before closing this page.";
  getElement("#review-status").textContent =
    `${countVerdicts("ship")} accepted, ${countVerdicts("false")} rejected, ${countVerdicts("")} unreviewed${warning}`;
  getElement("#row-count").textContent = `${formatCount(state.rows.length)} of ${formatCount(detections.length)} shown.`;
  renderCounts();
  renderDetail();
  renderTable();
  renderMap();
}

function selectRow(row) {
  state.selected = row;
  const top = state.rows.indexOf(row) * ROW_HEIGHT_PX;
  const viewportHeight = scroller.clientHeight - getElement("#detections thead").offsetHeight;
  scroller.scrollTop = Math.min(Math.max(scroller.scrollTop, top + ROW_HEIGHT_PX - viewportHeight), top);
  renderPage();
  map.panIntoView(row.point);
}

// A reviewed row stays in the table until the filters or the order change, so that a wrong key can be corrected.
function handleKey(event) {
  const key = event.key.toLowerCase();
  const isEditing = event.target.matches("select, input[type=number]");
  if (!state.selected || isEditing || event.ctrlKey || event.metaKey || event.altKey) return;
  if (!(key in VERDICT_KEYS || key in SELECTION_KEYS)) return;
  event.preventDefault();
  if (key in VERDICT_KEYS) setVerdict(state.selected, VERDICT_KEYS[key]);
  const step = SELECTION_KEYS[key] ?? (VERDICT_KEYS[key] ? 1 : 0);
  selectRow(state.rows[state.rows.indexOf(state.selected) + step] ?? state.selected);
}

for (const element of document.querySelectorAll("[data-column]")) element.hidden = !hasColumn(element.dataset.column);
for (const select of [form.firstDate, form.lastDate]) select.append(...dates.map((date) => new Option(date)));
scenes.forEach((scene, index) => form.scene.append(new Option(scene.name, index)));
form.oninput = applyFilters;
form.onchange = ({ target }) => target.matches("select") && target.blur();
form.onreset = () => setTimeout(applyFilters);
form.onsubmit = (event) => event.preventDefault();
scroller.onscroll = renderTable;
document.onkeydown = handleKey;
window.onresize = renderTable;
window.onstorage = () => {
  loadVerdicts();
  renderPage();
};
getElement("#save").onclick = saveVerdicts;
getElement("#zoom-in").onclick = () => map.zoomBy(2);
getElement("#zoom-out").onclick = () => map.zoomBy(1 / 2);
getElement("#zoom-fit").onclick = () => map.fitBounds();
getElement("#show-image").onchange = renderMap;
loadVerdicts();
renderHeader();
renderScenes();
applyFilters();
