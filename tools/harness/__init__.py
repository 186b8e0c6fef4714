"""What the Makefile runs. It uses only the standard library, because it is what installs everything else."""
