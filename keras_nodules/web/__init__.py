"""The reading room's web server: the worklist, the viewer, uploads and sign-in. It imports no TensorFlow."""

from keras_nodules.web.accounts import Accounts
from keras_nodules.web.app import run_server
from keras_nodules.web.config import ServerConfig, define_flags, manage_accounts

__all__ = ["Accounts", "ServerConfig", "define_flags", "manage_accounts", "run_server"]
