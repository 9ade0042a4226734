"""What Python's standard library cannot do with a file on Windows. Elsewhere this is empty."""

import sys

if sys.platform == "win32":
    import ctypes
    import msvcrt
    import os
    from ctypes import wintypes
    from pathlib import Path

    _READ, _SHARE_READ, _SHARE_DELETE, _OPEN_EXISTING = 0x80000000, 1, 4, 3
    _BASIC_INFO = 0
    _ACCESS_LIST, _DOES_NOT_INHERIT = 4, 0x1000
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _security = ctypes.WinDLL("advapi32", use_last_error=True)
    _kernel.CreateFileW.restype = ctypes.c_ssize_t

    def open_against_writers(path: str | Path, _flags: int) -> int:
        """An `opener` for reading. The file can then be renamed, but not written to."""
        sharing, access = _SHARE_READ | _SHARE_DELETE, wintypes.DWORD(_READ)
        handle = _kernel.CreateFileW(str(path), access, sharing, None, _OPEN_EXISTING, 0, None)
        if handle == -1:
            raise _last_error(path)
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

    def change_time(file: Path) -> int:
        """What `st_ctime` is on other systems. Here that is when the file was made."""
        times = (ctypes.c_int64 * 5)()
        with file.open("rb") as stream:
            handle = wintypes.HANDLE(msvcrt.get_osfhandle(stream.fileno()))
            size = ctypes.sizeof(times)
            if not _kernel.GetFileInformationByHandleEx(handle, _BASIC_INFO, times, size):
                raise _last_error(file)
        return int(times[3])

    def copy_access_list(source: Path, target: Path, *, only_private: bool = False) -> None:
        """A private list is one that takes nothing from its folder's. FAT has no lists at all."""
        size = wintypes.DWORD()
        _security.GetFileSecurityW(str(source), _ACCESS_LIST, None, 0, ctypes.byref(size))
        rights = ctypes.create_string_buffer(size.value)
        if not _security.GetFileSecurityW(
            str(source), _ACCESS_LIST, rights, size, ctypes.byref(size)
        ):
            return
        control = int.from_bytes(rights.raw[2:4], "little")
        if control & _DOES_NOT_INHERIT or not only_private:
            _security.SetFileSecurityW(str(target), _ACCESS_LIST, rights)

    def _last_error(file: str | Path) -> OSError:
        error = ctypes.WinError(ctypes.get_last_error())
        error.filename = str(file)
        return error
