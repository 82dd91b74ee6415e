# Every weight trains.
name: none
