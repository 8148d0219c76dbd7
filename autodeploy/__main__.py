"""`python -m autodeploy` is the `autodeploy` command."""

from autodeploy.cli.main import main

raise SystemExit(main())
