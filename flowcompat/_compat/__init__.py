"""Support for the modules that exist because libraries expect them of torch."""
