from dflash_trt.cli.main import main

main()
