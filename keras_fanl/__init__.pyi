import keras_fanl_runtime.errors

from . import augmentation as augmentation
from . import benchmarking as benchmarking
from . import callbacks as callbacks
from . import datasets as datasets
from . import fuzzy as fuzzy
from . import layers as layers
from . import models as models
from . import report as report
from . import training as training
from . import tuning as tuning
from .benchmarking import benchmark as benchmark
from .explainability import explain as explain
from .explainability import grad_cam as grad_cam
from .models.attention_insertion import insert_attention as insert_attention
from .runs.run import Run as Run
from .runs.run import load as load
from .tuning import tune as tune
from .uncertainty.head import fit_verdict as fit_verdict
from .workflows.calibrate import Target as Target
from .workflows.calibrate import calibrate as calibrate
from .workflows.create_run import create_run as create_run
from .workflows.cross_validate import cross_validate as cross_validate
from .workflows.evaluate import evaluate as evaluate
from .workflows.export import export as export
from .workflows.predict import predict_files as predict_files
from .workflows.train import train as train

__version__: str
InputError = keras_fanl_runtime.errors.InputError
