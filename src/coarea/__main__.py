from coarea.cli import main

main()
