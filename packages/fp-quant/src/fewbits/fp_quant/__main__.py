"""``python -m fewbits.fp_quant`` is ``fewbits-quant``."""

from ._cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
