"""Questions about conditions on symbolic sizes. Ours are plain numbers, so each condition is simply known."""

guard_or_false = guard_or_true = guard_size_oblivious = statically_known_true = bool
