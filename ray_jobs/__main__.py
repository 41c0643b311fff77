from ray_jobs.cli.parser import main

raise SystemExit(main())
