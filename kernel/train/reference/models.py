"""Writes PyTorch's initial weights and 20 losses for a CNN and a GPT, which `src/tests/models.rs` builds too."""

import gzip
import json
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

HERE = Path(__file__).parent
STEPS = 20


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.norm = nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.second, self.head = nn.Conv2d(4, 8, 3, stride=2, padding=1), nn.Linear(8, 10)

    def forward(self, pixels: Tensor) -> Tensor:
        hidden = F.max_pool2d(self.norm(self.first(pixels.view(-1, 1, 8, 8))).relu(), 2)
        return self.head(F.avg_pool2d(self.second(hidden).relu(), 2).flatten(1))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        rows, positions, _ = hidden.shape
        parts = self.project(self.before_attention(hidden)).view(rows, positions, 3, self.heads, -1)
        seen = F.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4), is_causal=True)
        hidden = hidden + self.merge(seen.permute(0, 2, 1, 3).reshape(hidden.shape))
        return hidden + self.narrow(F.gelu(self.widen(self.before_mlp(hidden))))


class Gpt(nn.Module):
    """The model of notebooks/gpt.ipynb."""

    def __init__(self, vocabulary: int, context: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.layers = nn.Sequential(*[Layer(width, heads) for _ in range(depth)])
        self.norm, self.head = nn.RMSNorm(width, eps=1e-5), nn.Linear(width, vocabulary, bias=False)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.01)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.norm(self.layers(self.tokens(ids) + self.positions.weight)))


def save_weights(model: nn.Module, name: str) -> None:
    floats = {key: value for key, value in model.state_dict().items() if value.is_floating_point()}
    save_file(floats, HERE / f"{name}.safetensors")


def train(name: str, model: nn.Module, x: Tensor, y: Tensor, factor: Callable[[int], float]) -> None:
    """Vectors have no weight decay, and the norm is clipped to 1."""
    save_weights(model, name)
    vectors, matrices = ([it for it in model.parameters() if (it.dim() == 1) == wanted] for wanted in (True, False))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], 1e-2)
    schedule, losses = torch.optim.lr_scheduler.LambdaLR(optimizer, factor), []
    for inputs, labels in list(zip(x.split(16), y.split(16), strict=True))[:STEPS]:
        loss = F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    held_out = F.cross_entropy(model.eval()(x[-50:]).flatten(0, -2), y[-50:].flatten()).item()
    (HERE / f"{name}.json").write_text(json.dumps({"losses": losses, "held_out": held_out}) + "\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    lines = gzip.decompress((HERE.parent / "data/digits.csv.gz").read_bytes()).split()
    digits = torch.tensor([[int(field) for field in line.split(b",")] for line in lines])
    train("cnn", Cnn(), digits[:, :64] / 16, digits[:, 64], lambda done: (1 - done / STEPS) ** 2)
    # Each pixel's 17 shades serve as tokens.
    train("gpt", Gpt(17, 16, 16, 2, 2), digits[:, 16:32], digits[:, 17:33], lambda done: min(done / 4, 1))
