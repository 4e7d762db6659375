import gc
import tracemalloc

import flowcompat as flow
from flowcompat import nn
from flowcompat.utils.data import DataLoader, TensorDataset


def test_two_thousand_steps_hold_their_memory_level_without_the_collector():
    flow.manual_seed(0)
    inputs = flow.randn(400, 16)  # few enough rows that the bounded cache of views comes to rest
    loader = DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), 2, shuffle=True)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(inplace=True), nn.Linear(32, 2))
    optimizer = flow.optim.AdamW(model.parameters())
    scheduler = flow.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2000)

    def train(epochs):
        for _ in range(epochs):
            for x, y in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                scheduler.step()
        garbage = gc.collect()  # this also empties Python's free lists, which would look like growth
        return tracemalloc.get_traced_memory()[0], garbage

    train(1)  # compiles the kernels, and fills the caches
    gc.disable()
    tracemalloc.start()
    try:
        before, _ = train(1)
        after, garbage = train(8)
    finally:
        tracemalloc.stop()
        gc.enable()
    assert garbage == 0
    assert after - before < 1600 * 16  # less than the smallest object for each step
    assert (model(inputs).argmax(1) == (inputs[:, 0] > 0)).float().mean() > 0.95
