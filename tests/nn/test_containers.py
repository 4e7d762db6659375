"""Each row is applied to a fresh container, and both its result and the container are compared."""

from collections import OrderedDict

from tests.nn.scenarios import each_like_torch, evaluate, expressions, failure

CONTAINERS = {
    "seq": "Sequential(ReLU(), Tanh(), Linear(1, 2))",
    "named": "Sequential(OrderedDict(a=ReLU(), b=Tanh(), c=Linear(1, 2)))",
    "modules": "ModuleList([ReLU(), ReLU(), Sequential(Tanh()), Sequential(Tanh()), Linear(1, 2)])",
    "by_name": "ModuleDict({'b': ReLU(), 'a': Linear(1, 2)})",
    "values": "ParameterList([r(2, 3), Parameter(r(1)), 5])",
    "keyed": "ParameterDict({'b': r(2), 'a': r(1, 2), 'c': 5})",
}
LIST_USES = """c[-1]; c[1:]; c[::-2]; len(c); list(c); c.append(ELU()); c.extend([ELU(), GELU()]); c.pop(1);
    c.pop(slice(0, 2)); [c.insert(1, ELU()), c][1]; c.__setitem__(-2, ELU()); c.__delitem__(0); c + c"""
USES = {
    "seq": LIST_USES + "; c * 2; 2 * c; c.__imul__(3); c.__iadd__(Sequential(ELU())); c.insert(-1, ELU())",
    "named": "c[0]; c[1:]; c.b; c.__setitem__(1, ELU()); c.__delitem__(1); c.append(ELU()); c + c",
    "modules": LIST_USES + "; c + [ELU()]; c.__iadd__([ELU()]); c[flow.tensor(1)]; ModuleList()",
    "by_name": """c['a']; 'a' in c; list(c); list(c.items()); list(c.values()); c.pop('b'); c.clear(); len(c);
        c.update([('z', ELU()), ('b', ELU())]); c.update(ModuleDict({'k': ELU()})); c.__delitem__('a')""",
    "values": "c[-1]; c[:2]; list(c); c.append(r(1)); c.__iadd__([r(2)]); c.__setitem__(0, r(4)); c.parameters()",
    "keyed": """c['a']; list(c); list(reversed(c)); c.items(); c.values(); c.get('x', 1); c.pop('a'); c.popitem();
        c.setdefault('x', r(1)); c.copy(); c.clear(); c.fromkeys('yx', 1); c | ParameterDict({'d': r(1)});
        c.update(OrderedDict(z=r(1), y=r(1))); c.update([('q', r(1))]); 'c' in c""",
}
MISUSES = {
    "seq": "c[3]; c[-4]; c['0']; c + [ReLU()]; c * 0; c * 1.5; c.insert(5, ReLU()); c.append(3); Sequential([ReLU()])",
    "modules": "c[5]; c.extend(3); c.append(3); c(1)",
    "by_name": "c['x']; c.update(3); c.update([3]); c.update([('a', ReLU(), 1)]); c.update({'a.b': ReLU()})",
    "values": "c[3]; c.extend(r(2)); c(1)",
    "keyed": "c[0]; c['x']; c.update(3); c(1); ParameterDict().popitem()",
}


def table(uses):
    return [(kind, source) for kind, sources in uses.items() for source in expressions(sources)]


@each_like_torch(*table(USES))
def test_use(flow, row):
    container = evaluate(flow, CONTAINERS[row[0]], OrderedDict=OrderedDict)
    yield evaluate(flow, row[1], c=container, OrderedDict=OrderedDict), container


@each_like_torch(*table(MISUSES))
def test_misuse(flow, row):
    yield failure(evaluate, flow, row[1], c=evaluate(flow, CONTAINERS[row[0]]))
