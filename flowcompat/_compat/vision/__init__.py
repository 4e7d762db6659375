"""Our versions of torchvision's compiled operators. Importing a module defines them; `ops.load_library` does."""
