"""The tiny transformer that the text examples train."""

import torch

PADDING = 256


class LanguageModel(torch.nn.Module):
    """Predicts each byte of a batch of rows from those before it, and returns the mean loss."""

    def __init__(self, context: int, width: int = 64) -> None:
        super().__init__()
        self.bytes, self.places = torch.nn.Embedding(PADDING + 1, width), torch.nn.Embedding(context, width)
        self.layers = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = torch.nn.Sequential(torch.nn.LayerNorm(width), torch.nn.Linear(width, PADDING))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        length = rows.shape[1] - 1
        hidden = self.bytes(rows[:, :-1]) + self.places.weight[:length]
        mask = torch.nn.Transformer.generate_square_subsequent_mask(length, rows.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits, targets = self.head(hidden).flatten(0, 1), rows[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits, targets, ignore_index=PADDING)
