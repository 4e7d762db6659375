"""`porttool compare`: where a program first behaves differently on PyTorch and on flowcompat."""

from porttool.compare.command import compare
