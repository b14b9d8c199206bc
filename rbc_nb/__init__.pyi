# What can be imported from rbc_nb itself. This file is written by hand: __init__.py loads each name from it lazily.
from .analysis.batch import analyze as analyze
from .analysis.compare import compare as compare
from .analysis.export import export as export
from .analysis.naming import name_cells as name_cells
from .analysis.naming import name_crops as name_crops
from .analysis.outline import outline as outline
from .analysis.result import open_analysis as open_analysis
from .analysis.review import review as review
from .analysis.train import train as train
from .analysis.validate import validate as validate
from .data.images import read_image as read_image
from .errors import InputError as InputError
from .models.store import load_model as load_model

__version__: str
