"""The parts of convert that run the model: --calibrate, --self-calibrate, --bits and --distill."""
