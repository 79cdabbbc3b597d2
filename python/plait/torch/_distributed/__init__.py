"""Working over several ranks: a back end for torch.distributed, and the parallel layers."""
