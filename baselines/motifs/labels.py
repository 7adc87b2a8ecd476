"""Label decoding, and its non-maximum suppression."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sgg
from sgg.baselines.motifs.highway import HighwayCell, HighwaySteps, call_uncompiled

NMS_IOU = 0.3


class LabelDecoder(nn.Module):
    """Labels the boxes autoregressively, each conditioned on the previous label.

    `context_dim` is the dimension of its input, if not `hidden`.
    """

    def __init__(
        self, num_labels: int, hidden: int, embedding: int, dropout: float, context_dim: int = 0
    ) -> None:
        super().__init__()
        self.start_token = num_labels
        self.previous = nn.Embedding(num_labels + 1, embedding)
        self.cell = HighwayCell((context_dim or hidden) + embedding, hidden, dropout, bias=True)
        self.out = nn.Linear(hidden, num_labels + 1)

    def forward(
        self, context: Tensor, prior: Tensor, targets: Tensor | None, has_background: bool = True
    ) -> Tensor:
        """Return logits [B, N, labels + 1].

        Args:
            context: [B, N, context_dim].
            prior: [B, N, labels + 1], added to the logits.
            targets: [B, N] for teacher forcing. A background target yields to the prediction.
            has_background: False if only the padding of `targets` is background.
        """
        dropout_mask, outputs = self.cell.sample_dropout_mask(len(context)), None
        context, labels = context.transpose(0, 1), None if targets is None else targets.T
        if labels is None or has_background:
            labels, outputs = call_uncompiled(
                self._decode_greedily, context, prior, labels, dropout_mask
            )
        if outputs is None or torch.is_grad_enabled():
            previous = self.previous(F.pad(labels[:-1], (0, 0, 1, 0), value=self.start_token))
            outputs = self.cell(torch.cat([context, previous], -1), dropout_mask)
        return prior + self.out(outputs).transpose(0, 1)

    @torch.no_grad()
    def _decode_greedily(
        self, context: Tensor, prior: Tensor, targets: Tensor | None, dropout_mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return labels [N, B] and outputs [N, B, hidden]. Only `prior` is batch-major."""
        embeddings = self.previous.weight
        projected = self.cell.project_inputs(F.pad(context, (0, embeddings.shape[1])))
        steps = HighwaySteps(projected, self.cell.from_state.weight, dropout_mask)
        logits = (prior + self.out.bias)[..., :-1].transpose(0, 1).contiguous()
        if targets is not None:  # an infinite logit forces each foreground target
            classes = torch.arange(self.start_token, device=targets.device)
            logits.masked_fill_(targets[..., None] == classes, torch.inf)
        label_weight = self.cell.from_input.weight[:, context.shape[2] :].T
        out_weight, outputs = self.out.weight[:-1].T, steps.iterate_outputs()
        labels = [torch.full((len(prior),), self.start_token, device=prior.device)]
        for blocks, step_logits in zip(steps.blocks.unbind(), logits.unbind(), strict=True):
            blocks.addmm_(embeddings.index_select(0, labels[-1]), label_weight)
            labels.append(step_logits.addmm_(next(outputs), out_weight).argmax(1))
        return torch.stack(labels[1:]), steps.outputs[1:]


def apply_label_nms(
    probs: Tensor, boxes: Tensor, mask: Tensor, threshold: float = NMS_IOU
) -> Tensor:
    """Return labels [B, N] from `probs` [B, N, labels] and per-class `boxes` [B, N, labels, 4].

    Each step assigns the most probable (box, label), and suppresses it in overlapping boxes.
    """
    # Suppressed entries are 0, padding is -1 and assigned boxes are -2, so each box is taken once.
    probs, (image_count, length, label_count) = probs.where(mask[..., None], -1), probs.shape
    probs, indices = probs.contiguous(), []
    flat_probs = probs.view(image_count, -1)
    for _ in range(length):
        indices.append(flat_probs.argmax(1).view(-1, 1, 1))
        box, label = indices[-1] // label_count, (indices[-1] % label_count).expand(-1, length, 1)
        class_boxes = boxes.gather(2, label[..., None].expand(-1, -1, -1, 4)).squeeze(2)
        overlaps = sgg.iou(class_boxes, class_boxes.gather(1, box.expand(-1, 1, 4))) >= threshold
        column = probs.gather(2, label)
        probs.scatter_(2, label, column.clamp(max=0).where(overlaps[..., None], column))
        probs.scatter_(1, box.expand(-1, 1, label_count), -2)
    assigned = torch.cat(indices, 1)[..., 0]
    return torch.zeros_like(assigned).scatter(1, assigned // label_count, assigned % label_count)


def apply_class_nms(probs: Tensor, boxes: Tensor, mask: Tensor) -> Tensor:
    """As `apply_label_nms`, for NoContext: a box takes its best label that survives class NMS."""
    surviving = sgg.suppressed_by_class(boxes, probs * mask[..., None], NMS_IOU)
    return surviving.argmax(-1).where(surviving.any(-1), probs.argmax(-1))
