from queuety_core.cli import main

main()
