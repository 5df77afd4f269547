from kernelproof.cli.app import main

main()
