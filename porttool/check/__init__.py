"""`porttool check`: the torch names and keywords that a code base uses and flowcompat lacks."""

from porttool.check.command import check
