from gpukde.cli.main import main

raise SystemExit(main())
