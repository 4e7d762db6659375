from collections import OrderedDict, defaultdict, deque, namedtuple

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as theirs

import flowcompat as flow
from flowcompat.utils import _pytree as ours

Point = namedtuple("Point", "x y")


def containers(children):
    lists, dicts = st.lists(children, max_size=3), st.dictionaries(st.sampled_from("abc"), children)
    return st.one_of(
        *(lists.map(kind) for kind in (list, tuple, deque)),
        *(dicts.map(kind) for kind in (dict, OrderedDict, lambda items: defaultdict(list, items))),
        st.builds(Point, children, children),
    )


@given(st.recursive(st.integers(0, 9) | st.none(), containers, max_leaves=8))
def test_matches_torch(tree):
    leaves, spec = ours.tree_flatten(tree)
    assert leaves == theirs.tree_leaves(tree)
    assert repr(ours.tree_unflatten(leaves, spec)) == repr(tree)
    assert ours.tree_map(lambda a, b: [a, b], tree, tree) == theirs.tree_map(lambda a, b: [a, b], tree, tree)
    assert ours.tree_map_only(int, str, tree) == theirs.tree_map_only(int, str, tree)
    paths = ours.tree_map_with_path(lambda path, _: ours.keystr(path), tree)
    assert paths == theirs.tree_map_with_path(lambda path, _: theirs.keystr(path), tree)
    assert [ours.key_get(tree, path) for path, _ in ours.tree_leaves_with_path(tree)] == leaves


def test_our_tuples_and_registered_classes_are_containers():
    class Box:
        def __init__(self, content):
            self.content = content

    ours.register_pytree_node(Box, lambda box: ([box.content], None), lambda values, _: Box(*values))
    box, size, best = ours.tree_map(lambda leaf: leaf + 1, [Box(1), flow.Size([2]), flow.ones(2).max(0)])
    assert (box.content, size.numel(), best.values.item()) == (2, 3, 2)


@pytest.mark.parametrize("other", [[1], ([1], 2), [1, {"b": 2}]])
def test_unlike_trees_are_refused(other):
    with pytest.raises(ValueError, match="mismatch"):
        ours.tree_map(max, [1, {"a": 2}], other)
