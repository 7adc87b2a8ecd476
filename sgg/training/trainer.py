"""The optimisation loop, which every model shares."""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from itertools import islice, product, tee
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sgg.data.sampler import BatchSampler
from sgg.data_prep.errors import InputError
from sgg.modeling.stages import Stage
from sgg.structures.batch import SampleIndex
from sgg.structures.losses import Mean
from sgg.training.checkpoint import SignalHandler, TrainingState
from sgg.utils.device import ExecutionConfig, HostTransfer, enable_autocast, set_seed, set_tf32
from sgg.utils.logging import logger, track_progress

CHECKPOINT_INTERVAL_SECONDS = 600
SGD_MOMENTUM = 0.9
CLIP_EPSILON = 1e-6  # as in `clip_grad_norm_`
GPU_LOG_INTERVAL = 20  # steps; reading a loss makes the host wait for the GPU

BatchLoader = Callable[[Iterable[Sequence[SampleIndex]]], Iterable[Any]]


class MicroBatch(NamedTuple):
    """This rank's shard of one forward pass."""

    indices: Sequence[SampleIndex]
    weight: int  # 0 if the shard is empty: the rank then repeats a sample, to join the all-reduce
    seed: int | None  # if it begins a pass over the batch
    ends_step: bool
    count_only: bool  # it belongs to the pass that counts the denominators of the loss terms


class _StepRecord(NamedTuple):
    step: int
    learning_rate: float
    loss_names: list[str]
    values: Tensor  # on the device: each loss, and then the gradient norm


class _LossModule(nn.Module):
    """DistributedDataParallel averages gradients only for what passes through a `forward`."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.module, self.compute_losses = stage.module, stage.compute_losses

    def forward(self, get_batch: Callable[[], Any]) -> tuple[list[str], Tensor]:
        """Return the terms' names, and [2, terms] their numerators and denominators.

        The batch comes through a function, or DistributedDataParallel would copy it.
        """
        size, losses = len(batch := get_batch()), self.compute_losses(batch)
        terms = [t if isinstance(t, Mean) else Mean(t * size, size) for t in losses.values()]
        totals = torch.stack([total.float() for total, _ in terms])
        zero = totals.new_zeros(())
        return list(losses), torch.stack([totals, torch.stack([zero + n for _, n in terms])])


class Trainer:
    """Runs one stage, resuming from `checkpoint_directory` if that has its checkpoint.

    Args:
        load_batches: Turns lists of indices into what `stage.compute_losses` receives.
        summary_writer: TensorBoard's, or None.
    """

    def __init__(
        self,
        stage: Stage,
        sampler: BatchSampler,
        load_batches: BatchLoader,
        execution: ExecutionConfig,
        checkpoint_directory: Path | None = None,
        summary_writer: Any = None,
    ) -> None:
        self.stage, self.schedule, self.sampler = stage, stage.schedule, sampler
        self.load_batches, self.summary_writer = load_batches, summary_writer
        self.device, self.distributed = execution.device, execution.distributed
        self.step_count = self.schedule.count_steps(sampler.steps_per_epoch)
        self.parameters = [p for p in stage.module.parameters() if p.requires_grad]
        scaler = torch.amp.GradScaler(self.device.type, enabled=self.schedule.precision == "fp16")
        self.state = TrainingState(stage.module, self._build_optimizer(), scaler)
        file_name = f"{stage.name.replace(' ', '-')}.safetensors"
        self.checkpoint_path = checkpoint_directory and checkpoint_directory / file_name
        if self.checkpoint_path and self.distributed.run_on_main(self.checkpoint_path.exists):
            self.state.load(self.checkpoint_path)
            logger.info(
                f"Resuming {stage.name} after step {self.state.step:,} of {self.step_count:,}."
            )
        self.local_module = _LossModule(stage)
        self.wrapped_module = self.distributed.wrap_module(self.local_module)
        self.last_save_time, self.signals = monotonic(), SignalHandler()
        self.pending_records: list[_StepRecord] = []
        self.epoch_losses: dict[str, list[float]] = defaultdict(list)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        submodules = self.stage.lr_multipliers.items()
        multipliers = {p: value for module, value in submodules for p in module.parameters()}
        members = defaultdict(list)
        for name, parameter in self.stage.module.named_parameters():
            if parameter.requires_grad:
                weight_decay = self.schedule.weight_decay
                if "bias" in name and not self.schedule.decay_biases:
                    weight_decay = 0.0
                members[multipliers.get(parameter, 1.0), weight_decay].append(parameter)
        groups = [
            {"params": parameters, "lr_multiplier": multiplier, "weight_decay": weight_decay}
            for (multiplier, weight_decay), parameters in members.items()
        ]
        if self.schedule.optimizer == "sgd":
            return torch.optim.SGD(groups, momentum=SGD_MOMENTUM)
        return torch.optim.AdamW(groups, fused=True)

    def train(self) -> None:
        """Run the remaining steps, and leave the module with its final or its best weights."""
        stage, state = self.stage, self.state
        with self.signals.install_handlers(), closing(self._iterate_inputs()) as inputs:
            self._run_steps(inputs)
        state.optimizer.zero_grad()
        if state.best_weights:
            stage.module.load_state_dict(state.best_weights)
            best_score = 100 * max(state.scores)
            logger.info(f"  {stage.name} keeps its best weights, at {best_score:.2f} on val.")

    def _iterate_inputs(self) -> Generator[tuple[MicroBatch, Any], None, None]:
        step = self.state.step
        batches = islice(self.sampler.iterate_batches(step), max(self.step_count - step, 0))
        micro_batches, prefetched = tee(m for batch in batches for m in self._split_batch(batch))
        yield from zip(micro_batches, self.load_batches(m.indices for m in prefetched), strict=True)

    def _split_batch(self, batch: list[SampleIndex]) -> Iterator[MicroBatch]:
        size = math.ceil(len(batch) / self.schedule.accumulate)
        passes = (True, False) if self.schedule.accumulate > 1 else (False,)
        for count_only, start in product(passes, range(0, len(batch), size)):
            shard = self.distributed.get_shard(batch[start : start + size])
            seed = None if start else batch[0].seed + self.distributed.rank
            ends_step = not count_only and start + size >= len(batch)
            yield MicroBatch(shard or [batch[start]], int(bool(shard)), seed, ends_step, count_only)

    def _run_steps(self, inputs: Iterator[tuple[MicroBatch, Any]]) -> None:
        name, state, steps_per_epoch = self.stage.name, self.state, self.sampler.steps_per_epoch
        plateau_count, remaining = self._validate_if_due(), self.step_count - state.step
        log_interval = 1 if self.device.type == "cpu" else GPU_LOG_INTERVAL
        self.stage.module.train()
        for _ in track_progress(range(remaining), remaining, f"Training {name}"):
            if plateau_count >= self.schedule.max_plateaus:
                logger.info(f"  {name} ends here: validation has stalled {plateau_count} times.")
                break
            lr = self.schedule.compute_learning_rate(state.step, self.step_count, plateau_count)
            with set_tf32(self.schedule.precision != "fp32", self.device):
                self.run_step(inputs, lr)
            ends_epoch = not state.step % steps_per_epoch or state.step == self.step_count
            must_save = ends_epoch or self._is_validation_due
            if must_save or not state.step % log_interval:
                self._log_pending_steps()
                if must_save or monotonic() - self.last_save_time > CHECKPOINT_INTERVAL_SECONDS:
                    self._save_checkpoint()
                self._exit_if_signalled()
            if ends_epoch:
                means = ", ".join(f"{k} {np.mean(v):.3f}" for k, v in self.epoch_losses.items())
                epoch, total = (
                    math.ceil(n / steps_per_epoch) for n in (state.step, self.step_count)
                )
                logger.info(f"  {name}, epoch {epoch}/{total}: {means}")
                self.epoch_losses.clear()
            if self._is_validation_due:
                plateau_count = self._validate_if_due()

    def run_step(self, inputs: Iterator[tuple[MicroBatch, Any]], learning_rate: float) -> None:
        """Consume the micro-batches of one batch, and update the weights."""
        state, names, values = self.state, list[str](), list[Tensor]()
        denominators: dict[str, Tensor] = {}
        state.optimizer.zero_grad()
        for micro_batch, batch in inputs:
            if micro_batch.seed is not None:
                set_seed(micro_batch.seed, self.device)
            if micro_batch.count_only:
                for name, count in self._count_denominators(micro_batch, batch).items():
                    denominators[name] = denominators.get(name, 0) + count
                continue
            loss_names, loss_values = self._run_backward(micro_batch, batch, denominators)
            names += loss_names
            values.append(loss_values)
            if micro_batch.ends_step:
                break
        state.scaler.unscale_(state.optimizer)
        values.append(self._clip_gradients()[None])
        for group in state.optimizer.param_groups:
            group["lr"] = group["lr_multiplier"] * learning_rate
        state.scaler.step(state.optimizer)
        state.scaler.update()
        state.step += 1
        self.pending_records.append(
            _StepRecord(state.step, learning_rate, names, torch.cat(values))
        )

    def _clip_gradients(self) -> Tensor:
        """Return the global gradient norm before clipping."""
        if not self.schedule.clip_per_tensor:
            return nn.utils.clip_grad_norm_(self.parameters, self.schedule.clip)
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        norms = torch.stack(torch._foreach_norm(gradients))
        factors = (self.schedule.clip / (norms + CLIP_EPSILON)).clamp(max=1)
        torch._foreach_mul_(gradients, factors.unbind())
        return norms.norm()

    @torch.no_grad()
    def _count_denominators(self, micro_batch: MicroBatch, batch: Any) -> dict[str, Tensor]:
        """Sum them over the ranks. Copies of the buffers keep running statistics unchanged."""
        buffers = {name: value.clone() for name, value in self.local_module.named_buffers()}
        with enable_autocast(self.schedule.precision, self.device):
            names, terms = torch.func.functional_call(self.local_module, buffers, (lambda: batch,))
        counts = self.distributed.reduce_sum(terms[1] * micro_batch.weight)
        return dict(zip(names, counts, strict=True))

    def _run_backward(
        self, micro_batch: MicroBatch, batch: Any, denominators: Mapping[str, Tensor]
    ) -> tuple[list[str], Tensor]:
        """Return the losses' names and values. `denominators` is empty without accumulation."""
        distributed, module = self.distributed, self.wrapped_module
        with nullcontext() if micro_batch.ends_step else distributed.skip_gradient_sync(module):
            with enable_autocast(self.schedule.precision, self.device):
                names, terms = module(lambda: batch)
            terms = terms * micro_batch.weight
            totals, counts = distributed.reduce_sum(terms.detach().clone())
            if denominators:
                counts = torch.stack([denominators[name] for name in names])
            scale = 1 / counts.where(counts > 0, 1)
            self.state.scaler.scale((terms[0] * scale).sum() * distributed.world_size).backward()
        return names, totals * scale

    def _log_pending_steps(self) -> None:
        """Check that the losses are finite, which must precede any checkpoint, and log them."""
        arrays = HostTransfer([record.values for record in self.pending_records]).wait()
        for (step, learning_rate, names, _), array in zip(
            self.pending_records, arrays, strict=True
        ):
            *values, gradient_norm = array.tolist()
            losses = defaultdict[str, float](float)
            for name, value in zip(names, values, strict=True):
                if not math.isfinite(value):
                    raise self._build_divergence_error(step, f"the loss {name!r} is {value}")
                losses[name.partition("/")[0]] += value
            if not (math.isfinite(gradient_norm) or self.state.scaler.is_enabled()):
                raise self._build_divergence_error(step, "the gradient is not finite")
            self._write_scalars(step, {"rate": learning_rate, **losses})
            for name, value in losses.items():
                self.epoch_losses[name].append(value)
        self.pending_records.clear()

    def _build_divergence_error(self, step: int, cause: str) -> InputError:
        has_checkpoint = bool(self.checkpoint_path and self.checkpoint_path.exists())
        hint = " With --resume, it continues from the last checkpoint." * has_checkpoint
        return InputError(
            f"Training {self.stage.name} stopped at step {step}: {cause}. Try a lower lr.{hint}"
        )

    def _exit_if_signalled(self) -> None:
        """A signal to any rank stops them all."""
        number = self.signals.received
        if self.distributed.world_size > 1:
            received = torch.tensor([number, bool(number)], device=self.device)
            total, rank_count = self.distributed.reduce_sum(received)
            number = int(total // rank_count.clamp(min=1))
        if number:
            self._save_checkpoint()
            logger.info(
                f"Stopped after step {self.state.step:,}. The same command resumes from here; "
                "`sgg train` needs --resume."
            )
            self.distributed.wait_for_all()
            raise SystemExit(128 + number)

    @property
    def _is_validation_due(self) -> bool:
        step = self.state.step
        interval = self.schedule.validate_every or self.sampler.steps_per_epoch
        is_enabled = self.stage.validate is not None and self.schedule.uses_validation
        is_scheduled = step == self.step_count or not step % interval
        return is_enabled and is_scheduled and step > self.state.validated_at

    def _validate_if_due(self) -> int:
        """Return the number of plateaus so far."""
        stage, state = self.stage, self.state
        if self._is_validation_due and stage.validate:
            stage.module.eval()
            self.signals.defers_exit = False
            score = stage.validate()
            self.signals.defers_exit = True
            stage.module.train()
            if self.schedule.keep == "best" and score > max(state.scores, default=-math.inf):
                weights = stage.module.state_dict().items()
                state.best_weights = {name: value.to("cpu", copy=True) for name, value in weights}
            state.scores.append(score)
            state.validated_at = state.step
            self._write_scalars(state.step, {"validation": score})
            self._save_checkpoint()
            logger.info(f"  {stage.name}, step {state.step:,}: {100 * score:.2f} on val")
        return self.schedule.count_plateaus(state.scores)

    def _save_checkpoint(self) -> None:
        if self.checkpoint_path and self.distributed.is_main:
            self.state.save(self.checkpoint_path)
        self.last_save_time = monotonic()

    def _write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items() if self.summary_writer else ():
            self.summary_writer.add_scalar(f"{self.stage.name}/{name}", value, step)
