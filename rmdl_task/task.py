analyse=run=None
