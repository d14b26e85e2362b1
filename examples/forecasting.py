"""A forecast of hourly readings from windows of them. It is split by time, and normalised by the training part alone.

    python examples/forecasting.py

Prints the hours that each part has seen, and the forecast's error beside that of repeating the last day.
"""

import tempfile

import numpy as np
import torch

import shardstore

STATIONS, HOURS, SPLIT, PAST, FUTURE = 20, 3000, 2400, 72, 24


def write_store(path, rng):
    """Temperature and pressure, with a daily cycle, a slow drift and noise."""
    hours = np.arange(HOURS)
    with shardstore.Writer(path) as writer:
        for station in range(STATIONS):
            cycle = np.sin(2 * np.pi * (hours[:, None] / 24 + rng.random(2)))
            signal = cycle + rng.normal(0, 0.01, (HOURS, 2)).cumsum(axis=0) + rng.normal(0, 0.3, (HOURS, 2))
            readings = (signal * [6, 3] + [12, 1013]).astype(np.float32)
            writer.add_rows({"station": np.full(HOURS, station), "hour": hours, "readings": readings})
    return shardstore.open(path)


def train(store):
    # Split first: a window never crosses a gap in a subset, so none has hours of both parts.
    is_early = store.column("hour") < SPLIT
    early, late = store.subset(is_early), store.subset(~is_early)
    statistics = shardstore.moments(lambda batch: batch["readings"], shardstore.ShardDataset(early, batch_size=4096))
    mean, std = statistics.mean.float(), statistics.std.float()

    def past_and_future(batch):
        readings = ((batch["readings"] - mean) / std).transpose(1, 2)
        return readings[..., :PAST], readings[..., PAST:], batch["hour"]

    def windows(part, stride, **options):
        samples = part.windows(PAST + FUTURE, stride=stride, by="station")
        return shardstore.ShardDataset(samples, batch_size=128, transform=past_and_future, **options)

    model, last_hour = torch.nn.Linear(PAST, FUTURE), 0
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for past, future, hours in windows(early, 1, shuffle=True):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(past), future).backward()
        optimizer.step()
        last_hour = max(last_hour, hours.max().item())

    with torch.no_grad():
        past, future, hours = shardstore.gather(lambda batch: batch, windows(late, FUTURE))
        errors = [(forecast - future).square().mean().sqrt() for forecast in (model(past), past[..., -FUTURE:])]
    print(f"training ends at hour {last_hour:,}, and validation starts at hour {hours.min():,}")
    print(f"RMSE of {len(past)} forecasts: {errors[0]:.3f}, against {errors[1]:.3f} for repeating the last day")


def main():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train(write_store(f"{folder}/readings.store", np.random.default_rng(0)))


if __name__ == "__main__":
    main()
