"""What each device adds to the reference kernels. Importing this registers them, and loads nothing heavy."""

from flowcompat._devices import cpu, cuda
