"""Training tasks. A task defines its sampling, targets, loss, signatures and metrics.

A custom task is a subclass of `Task` with the decorator `@tasks.register`.
"""

# ruff: noqa: F401 - importing a task's module registers it.
from keras_nodules import backend  # Must be imported before Keras.
from keras_nodules.tasks.base import TASKS, EvaluationPredictor, Task, get_task, register
from keras_nodules.tasks.candidates import Candidates
from keras_nodules.tasks.detection import Detection
from keras_nodules.tasks.lesions import Lesions
from keras_nodules.tasks.malignancy import Malignancy
from keras_nodules.tasks.measurement import Measurement
from keras_nodules.tasks.multiclass import Multiclass
