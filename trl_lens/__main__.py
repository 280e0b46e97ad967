"""`python -m trl_lens` is `trl-lens`, for when the script is not on the PATH."""

from trl_lens.cli import main

main()
