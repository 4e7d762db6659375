"""The schedulers of `lr_scheduler`, by family. Their attributes are their state dicts, so the names are torch's."""
