"""The tiny transformer that the text examples train."""

import torch

PADDING, HEADS = 256, 4


class LanguageModel(torch.nn.Module):
    """Predicts each byte of a batch of rows from those before it, and returns the mean loss."""

    def __init__(self, context: int, width: int = 64) -> None:
        super().__init__()
        self.bytes, self.places = torch.nn.Embedding(PADDING + 1, width), torch.nn.Embedding(context, width)
        self.layers = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(width, HEADS, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = torch.nn.Sequential(torch.nn.LayerNorm(width), torch.nn.Linear(width, PADDING))

    def forward(self, rows: torch.Tensor, positions: torch.Tensor | None = None) -> torch.Tensor:
        """With `positions`, which are 0 where a document starts, no byte sees or predicts another document's."""
        places = torch.arange(rows.shape[1] - 1, device=rows.device)
        hidden, targets, unseen = self.bytes(rows[:, :-1]), rows[:, 1:], places > places[:, None]
        if positions is not None:
            places, targets = positions[:, :-1], targets.masked_fill(positions[:, 1:] == 0, PADDING)
            documents = (places == 0).cumsum(1)
            unseen = (unseen | (documents[:, None] != documents[:, :, None])).repeat_interleave(HEADS, 0)
        hidden = hidden + self.places(places)
        for layer in self.layers:
            hidden = layer(hidden, unseen, is_causal=positions is None)
        logits = self.head(hidden).flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=PADDING)
