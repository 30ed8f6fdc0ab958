from .extra_codes import add_extra_codes as add_extra_codes
from .query_model import QueryModel as QueryModel
from .term_selection import select_terms as select_terms
