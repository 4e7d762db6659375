"""`porttool rewrite`: port source code to flowcompat, or back."""

from porttool.rewrite.command import rewrite
