from tensortap.trials import no_refresh, refresh
from tensortap.trials.text import parse_bool, parse_list_from_str

__all__ = ["no_refresh", "parse_bool", "parse_list_from_str", "refresh"]
