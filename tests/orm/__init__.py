"""What holds for both ORMs, and the banks and the shop that other folders of tests use too."""
