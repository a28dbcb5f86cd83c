from .exports.export import export as export
from .report.dataset import write_report as write_report
from .report.plotting import plot as plot
from .stages.build import build as build
from .stages.tune import tune_dbscan as tune_dbscan
from .stages.verify import verify as verify
from .store.cache import Cache as Cache, Sample as Sample, open_cache as open_cache
from .utils.errors import UserError as UserError
