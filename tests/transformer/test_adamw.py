import numpy as np
import pytest

from neonish.optimizers.adamw import AdamW
from neonish.optimizers.schedules import Progress, Schedule
from neonish.optimizers.step_schedules import CosineSchedule, WarmupSchedule


def rates(schedule, steps, epoch=0):
    return [schedule.rate_at(1.0, Progress(epoch, step)) for step in steps]


def test_adamw_with_clipping_and_a_cosine_matches_pytorch(backend):
    torch = pytest.importorskip("torch")
    rng = np.random.RandomState(0)
    starts = [rng.randn(*shape).astype(np.float32) for shape in ((3, 4), (4,))]
    params = [backend.array(start) for start in starts]
    twins = [torch.tensor(start, requires_grad=True) for start in starts]
    settings = {"epsilon": 1e-3, "weight_decay": 0.3, "decay_vectors": False}
    optimizer = AdamW(0.1, gradient_clip_norm=2, schedule=CosineSchedule(8), **settings)
    groups = [{"params": twins[:1]}, {"params": twins[1:], "weight_decay": 0}]
    twin = torch.optim.AdamW(groups, 0.1, eps=1e-3, weight_decay=0.3)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(twin, 8)

    for step in range(8):
        gradients = [rng.randn(*start.shape).astype(np.float32) * step / 4 for start in starts]
        optimizer.advance_to(Progress(0, step))
        optimizer.update(params, [backend.array(gradient) for gradient in gradients])
        for tensor, gradient in zip(twins, gradients, strict=True):
            tensor.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_(twins, 2)
        twin.step()
        cosine.step()
    for param, tensor in zip(params, twins, strict=True):
        np.testing.assert_allclose(param.get(), tensor.detach(), atol=2e-6)


def test_schedules_by_hand():
    assert rates(WarmupSchedule(4), [0, 1, 3, 9]) == [0.25, 0.5, 1, 1]
    assert rates(WarmupSchedule(4, Schedule([1], 0.5)), [0, 9], epoch=1) == [0.125, 0.5]
    cosine = CosineSchedule(12, warmup_steps=2, final_rate=0.2)
    assert rates(cosine, [0, 1, 2, 7, 12, 99]) == pytest.approx([0.5, 1, 1, 0.6, 0.2, 0.2])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CosineSchedule(5, warmup_steps=5), r"less than total_steps \(5\)"),
        (lambda: WarmupSchedule(-1), "warmup_steps cannot be -1"),
        (lambda: AdamW(beta_2=1), "the betas lie in"),
        (lambda: AdamW(weight_decay=-1), r"weight_decay \(-1\) cannot be negative"),
    ],
)
def test_impossible_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
