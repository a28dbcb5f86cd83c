from .data.dataset import CacheDataset as CacheDataset
from .evaluation.comparison import compare as compare
from .evaluation.evaluator import evaluate as evaluate
from .evaluation.label_audit import audit as audit
from .evaluation.plots import plot as plot
from .evaluation.profiling import profile as profile
from .evaluation.scene_evaluator import evaluate_scenes as evaluate_scenes
from .experiments.runner import run_pipeline as run_pipeline
from .models.attention import BDAM as BDAM, Attention as Attention
from .models.detector import Detector as Detector
from .monitoring.prediction import Prediction as Prediction
from .monitoring.predictor import predict as predict
from .runs.onnx_export import export as export
from .runs.run import Run as Run, open_run as open_run
from .training.fitting import fit as fit
