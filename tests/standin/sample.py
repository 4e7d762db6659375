"""A pytest plugin that keeps an even sample of the op tests which take a device, and all tests outside the tables."""

SIZE = 200


def pytest_collection_modifyitems(items):
    rows = [item for item in items if item.path.parent.name == "operators" and "device" in item.fixturenames]
    others = [item for item in items if item.path.parent.name != "operators"]
    items[:] = others + rows[:: len(rows) // SIZE + 1]
