import gc
import weakref

from django.urls import resolve

PATH = "/api/users/get_my_user"


def test_a_response_is_freed_without_the_collector(api, rf):
    request = rf.post(PATH, {}, "application/json", headers={"Authorization": f"Bearer {api.token}"})
    gc.disable()
    try:
        response = resolve(PATH).func(request)
        assert response.status_code == 200
        remains = weakref.ref(response)
        del response
        assert remains() is None
    finally:
        gc.enable()
