"""The names by which the pickles of releases 0.1.0 and 0.2.0 call for a fit from `with_params`."""

from fedecomp.api.fitted import _restore_known

Known = _restore = _restore_known
