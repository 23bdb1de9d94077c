"""The names of the files in a run directory."""

MODEL_FILE = "model.keras"
RECORD_FILE = "run.json"
CALIBRATION_FILE = "calibration.json"
METRICS_FILE = "metrics.json"
CONFIG_FILE = "config.toml"
SAMPLES_FILE = "samples.json"
FORMAT_1_SAMPLES_FILE = "seen.txt"
# The record is last: a directory is a run once it has one.
RUN_FILES = (
    MODEL_FILE,
    CALIBRATION_FILE,
    METRICS_FILE,
    CONFIG_FILE,
    SAMPLES_FILE,
    FORMAT_1_SAMPLES_FILE,
    RECORD_FILE,
)

EVALUATION_FILE = "evaluation.json"
REPORT_FILE = "report.html"
EXPLANATION_FILE = "explanation.png"
PREDICTIONS_FILE = "predictions.csv"
LABEL_ERRORS_FILE = "label_errors.csv"
OUTLIERS_FILE = "outliers.csv"
EXPORT_FILES = {"onnx": "model.onnx", "savedmodel": "savedmodel", "litert": "model.tflite"}
DERIVED_FILES = (
    *(EVALUATION_FILE, REPORT_FILE, EXPLANATION_FILE),
    *(PREDICTIONS_FILE, LABEL_ERRORS_FILE, OUTLIERS_FILE),
    *EXPORT_FILES.values(),
)

LOGS_DIRECTORY = "logs"
CACHE_DIRECTORY = "cache"
CACHED_ONNX_PATTERN = f"model-v*-{'[0-9a-f]' * 64}.onnx"  # In `CACHE_DIRECTORY`
STAGING_DIRECTORY = "unfinished"
CHECKPOINT_FILE = "checkpoint.npz"
DATA_HASH_FILE = "data.sha256"
