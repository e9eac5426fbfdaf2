"""What every command shows and leaves behind: tables, a verdict, JUnit and an exit status."""
