"""Running a plan on the ranks of `torch.distributed`.

`part` plans, and is the module that a rank calls. `script` lists one rank's steps, with `slices`
for the operators whose arguments change with a cut, and `ranks` for what passes between ranks.
"""
