from keras_fanl_cli.main import main

raise SystemExit(main())
