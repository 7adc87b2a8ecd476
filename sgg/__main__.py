from sgg.cli import main

main()
