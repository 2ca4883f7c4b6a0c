from torch import Tensor


def group_advantages(rewards: Tensor) -> Tensor:
    """Standardise each group's rewards, [problems, samples]. A group of equal rewards gets exactly zero."""
    # Measured from the first reward, equal ones are exactly zero, so the mean leaves no residue to be magnified.
    offsets = rewards.double() - rewards[:, :1].double()
    centred = offsets - offsets.mean(1, keepdim=True)
    sample_std = (centred.square().sum(1, keepdim=True) / max(rewards.shape[1] - 1, 1)).sqrt()
    return (centred / (sample_std + 1e-6)).float()
