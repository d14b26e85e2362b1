import torch

import shardstore


def test_moving_keeps_the_attributes_of_a_tensor():
    image = torch.zeros(2)
    image.spacing = (1.0, 2.5)
    moved = shardstore.Record(image=image).to(torch.float64).image
    assert (moved.dtype, moved.spacing) == (torch.float64, (1.0, 2.5))
