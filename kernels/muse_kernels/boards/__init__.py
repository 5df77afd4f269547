"""Each board's entry points, from which its submission is bundled."""
