from gpukde.edges.cli import main

raise SystemExit(main())
